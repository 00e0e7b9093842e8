# To be exact with threads, nothing is inferred: each of the three blocks and three edges gets a
# counter of its own, with a `lock` prefix. Each edge of the branch gets a new block to hold its own.
#@ link: relocations pie
#@ flags: -instrument -conservative-instrumentation
#@ after: transform
#@ functions: main

function main
  test %edi, %edi
  jz .Ljoin
  add $1, %eax
.Ljoin:
  add %esi, %eax
  ret
end main

#@ expect:
# unit main
#   part main, 10 bytes
#     fate: reclaimed
#     treatment: move-labels
#   fragment 0 of main, hot: b0 b4 b1 b2 b3
#   b0 main, 2 bytes, start
#     +0x0 insert f0 48 ff 05 .. .. .. .. (8 bytes)
#       field 4 (Delta32): counters, addend -4
#     exit: if condition 4 to b3, else to b4
#     emitted as: branch to b3
#   b4 main+0x2, 0 bytes
#     +0x2 insert f0 48 ff 05 .. .. .. .. (8 bytes)
#       field 4 (Delta32): counters, addend 12
#     exit: jump to b1
#     emitted as: fall-through
#   b1 main+0x4, 3 bytes
#     +0x4 insert f0 48 ff 05 .. .. .. .. (8 bytes)
#       field 4 (Delta32): counters, addend 20
#     +0x7 insert f0 48 ff 05 .. .. .. .. (8 bytes)
#       field 4 (Delta32): counters, addend 28
#     exit: fall through to b2
#   b2 main+0x7, 3 bytes
#     +0x7 insert f0 48 ff 05 .. .. .. .. (8 bytes)
#       field 4 (Delta32): counters, addend 36
#     +0x9 return
#     exit: return
#   b3 main+0x2, 0 bytes
#     +0x2 insert f0 48 ff 05 .. .. .. .. (8 bytes)
#       field 4 (Delta32): counters, addend 4
#     exit: jump to b2
#     emitted as: jump to b2
