# In reverse order, neither way out of b0 comes next, so it needs a branch and a jump. Without the pass
# the likelier way, to b2, would take the branch. With it, the branch is inverted and seldom taken,
# and the likelier way takes the jump.
#@ link: relocations pie
#@ flags: -reorder-blocks=reverse --pass spare-branches
#@ profile: <_start> <main> 0 100
#@ profile: <.Lbranch> <.Llikely> 0 90
#@ profile: <.Lbranch> <.Lunlikely> 0 10
#@ after: transform
#@ functions: main

function main
  test %edi, %edi
.Lbranch:
  jz .Llikely
.Lunlikely:
  mov $1, %eax
  jmp .Ljoin
.Llikely:
  mov $2, %eax
.Ljoin:
  ret
end main

#@ expect:
# unit main
#   part main, 17 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by spare-branches: 1
#   fragment 0 of main, hot: b0 b3 b2 b1
#   b0 main, 2 bytes, start, count 100
#     exit: if condition 4 to b2 (90), else to b1 (10)
#     emitted as: inverted branch to b1, then jump to b2
#   b3 main+0x10, 1 byte, count 100
#     +0x10 return
#     exit: return
#   b2 main+0xb, 5 bytes, count 90
#     exit: fall through to b3 (90)
#     emitted as: jump to b3
#   b1 main+0x4, 5 bytes, count 10
#     exit: jump to b3 (10)
#     emitted as: jump to b3
