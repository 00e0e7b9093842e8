# The loop's body jumps back to the test. A copy of the test follows the body instead, so each round
# takes one branch and no jump. The copy gets 900 of the test's 1000 runs, and its exits in proportion.
#@ link: relocations pie
#@ flags: -reorder-blocks=none --pass invert-loops
#@ profile: <_start> <main> 0 100
#@ profile: <.Lbranch> <.Ldone> 0 100
#@ profile: <.Lbranch> <.Lbody> 0 900
#@ profile: <.Lagain> <.Ltest> 0 900
#@ after: transform
#@ functions: main

function main
  xor %eax, %eax
.Ltest:
  cmp %edi, %eax
.Lbranch:
  jge .Ldone
.Lbody:
  inc %eax
.Lagain:
  jmp .Ltest
.Ldone:
  ret
end main

#@ expect:
# unit main
#   part main, 11 bytes
#     marks: entry-kept
#     fate: reclaimed
#     treatment: move-labels
#   changes by invert-loops: 1
#   fragment 0 of main, hot: b0 b1 b2 b4 b3
#   b0 main, 2 bytes, start, count 100
#     exit: fall through to b1 (100)
#   b1 main+0x2, 2 bytes, count 100
#     exit: if condition 13 to b3 (10), else to b2 (90)
#     emitted as: branch to b3
#   b2 main+0x6, 2 bytes, count 900
#     exit: jump to b4 (900)
#     emitted as: fall-through
#   b4 main+0x2, 2 bytes, count 900
#     exit: if condition 13 to b3 (90), else to b2 (810)
#     emitted as: inverted branch to b2
#   b3 main+0xa, 1 byte, count 100
#     +0xa return
#     exit: return
