# The branch leads to a block that is only a jump, so it goes straight to that jump's target with its
# count of 30, and the block in between is dropped.
#@ link: relocations pie
#@ flags: -reorder-blocks=none --pass thread-jumps
#@ profile: <_start> <main> 0 100
#@ profile: <.Lbranch> <.Lhop> 0 30
#@ profile: <.Lbranch> <.Lreturn> 0 70
#@ profile: <.Lhop> <.Ltarget> 0 30
#@ after: transform
#@ functions: main

function main
  test %edi, %edi
.Lbranch:
  jnz .Lhop
.Lreturn:
  ret
.Ltarget:
  mov $1, %eax
  ret
.Lhop:
  jmp .Ltarget
end main

#@ expect:
# unit main
#   part main, 13 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by thread-jumps: 1
#   not emitted: b3
#   fragment 0 of main, hot: b0 b1 b2
#   b0 main, 2 bytes, start, count 100
#     exit: if condition 5 to b2 (30), else to b1 (70)
#     emitted as: branch to b2
#   b1 main+0x4, 1 byte, count 70
#     +0x4 return
#     exit: return
#   b2 main+0x5, 6 bytes, count 30
#     +0xa return
#     exit: return
