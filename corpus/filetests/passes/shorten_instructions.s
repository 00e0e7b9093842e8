# A 64-bit move of a small number, an addition with a four-byte immediate and `rep ret` all have
# shorter encodings. The move whose immediate is an address keeps its size, because the address may
# change, and so does the one whose number is negative, because a 32-bit move would not extend it.
#@ link: relocations fixed
#@ flags: --pass shorten-instructions
#@ after: transform
#@ functions: main

function main
  movabs $1, %rax
  .byte 0x81, 0xc1, 2, 0, 0, 0    # add $2, %ecx
  movabs $callback, %rdx
  mov $-1, %rsi
  rep ret
end main

function callback
  ret
end callback

#@ expect:
# unit main
#   part main, 35 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by shorten-instructions: 3
#   fragment 0 of main, hot: b0
#   b0 main, 35 bytes, start
#     +0x0 replace 10 bytes with b8 01 00 00 00 (5 bytes)
#     +0xa replace 6 bytes with 83 c1 02 (3 bytes)
#     +0x10 relocated Absolute64 callback
#     +0x21 return
#     +0x21 replace 2 bytes with c3 (1 byte)
#     exit: return
