# The first way jumps to a short block that returns, so it gets a copy of that block, with its 70 of
# the 100 runs, and needs no jump. The second way falls into the original.
#@ link: relocations pie
#@ flags: -reorder-blocks=none --pass duplicate-tails
#@ profile: <_start> <main> 0 100
#@ profile: <.Lbranch> <.Lelse> 0 30
#@ profile: <.Lbranch> <.Lthen> 0 70
#@ after: transform
#@ functions: main

function main
  test %edi, %edi
.Lbranch:
  jz .Lelse
.Lthen:
  mov $1, %eax
  jmp .Ljoin
.Lelse:
  mov $2, %eax
.Ljoin:
  add %esi, %eax
  ret
end main

#@ expect:
# unit main
#   part main, 19 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by duplicate-tails: 1
#   fragment 0 of main, hot: b0 b1 b4 b2 b3
#   b0 main, 2 bytes, start, count 100
#     exit: if condition 4 to b2 (30), else to b1 (70)
#     emitted as: branch to b2
#   b1 main+0x4, 5 bytes, count 70
#     exit: jump to b4 (70)
#     emitted as: fall-through
#   b4 main+0x10, 3 bytes, count 70
#     +0x12 return
#     exit: return
#   b2 main+0xb, 5 bytes, count 30
#     exit: fall through to b3 (30)
#   b3 main+0x10, 3 bytes, count 30
#     +0x12 return
#     exit: return
