# There are four blocks and four edges, but only two ways through them. The counts on a spanning tree
# follow from the others, so two counters are enough. One counts the branch's fall-through, in a new
# block, and the other the join. Each is a plain increment, since an `add` follows that overwrites
# the flags.
#@ link: relocations pie
#@ flags: -instrument
#@ after: transform
#@ functions: main

function main
  test %edi, %edi
  jz .Lelse
  add $1, %eax
  jmp .Ljoin
.Lelse:
  add $2, %eax
.Ljoin:
  add %esi, %eax
  ret
end main

#@ expect:
# unit main
#   part main, 15 bytes
#     fate: reclaimed
#     treatment: move-labels
#   fragment 0 of main, hot: b0 b4 b1 b2 b3
#   b0 main, 2 bytes, start
#     exit: if condition 4 to b2, else to b4
#     emitted as: branch to b2
#   b4 main+0x2, 0 bytes
#     +0x2 insert 48 ff 05 .. .. .. .. (7 bytes)
#       field 3 (Delta32): counters, addend -4
#     exit: jump to b1
#     emitted as: fall-through
#   b1 main+0x4, 3 bytes
#     exit: jump to b3
#     emitted as: jump to b3
#   b2 main+0x9, 3 bytes
#     exit: fall through to b3
#   b3 main+0xc, 3 bytes
#     +0xc insert 48 ff 05 .. .. .. .. (7 bytes)
#       field 3 (Delta32): counters, addend 4
#     +0xe return
#     exit: return
