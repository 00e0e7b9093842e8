# The two no-operations in the middle of the block are one run of four bytes, which is dropped whole.
#@ link: relocations pie
#@ flags: --pass remove-nops
#@ after: transform
#@ functions: main

function main
  mov $1, %eax
  nop
  nopl (%rax)
  add %edi, %eax
  ret
end main

#@ expect:
# unit main
#   part main, 12 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by remove-nops: 1
#   fragment 0 of main, hot: b0
#   b0 main, 12 bytes, start
#     +0x5 padding, 4 bytes
#     +0x5 replace 4 bytes with nothing
#     +0xb return
#     exit: return
