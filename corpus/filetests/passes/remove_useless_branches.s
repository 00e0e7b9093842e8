# Both ways of the first branch lead to the next block, so it becomes a jump, which needs no
# instruction. The same is true of `loop`, but that also decrements a register, and so it stays.
#@ link: relocations pie
#@ flags: --pass remove-useless-branches
#@ after: transform
#@ functions: main

function main
  test %edi, %edi
  jz .Lnext
.Lnext:
  mov $2, %ecx
  loop .Llast
.Llast:
  ret
end main

#@ expect:
# unit main
#   part main, 12 bytes
#     marks: entry-kept
#     fate: reclaimed
#     treatment: move-labels
#   changes by remove-useless-branches: 1
#   fragment 0 of main, hot: b0 b1 b2
#   b0 main, 2 bytes, start
#     exit: jump to b1
#     emitted as: fall-through
#   b1 main+0x4, 5 bytes
#     exit: if condition 128 to b2, else to b2
#     emitted as: branch to b2
#   b2 main+0xb, 1 byte
#     +0xb return
#     exit: return
