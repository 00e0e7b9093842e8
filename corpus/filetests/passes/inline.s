# The call to `leaf` is replaced by its load, without the `endbr64` and the return, and the load's field
# still names the variable. `reads_stack` would see another stack without its return address, so the
# call to it stays.
#@ link: relocations pie
#@ flags: --pass inline
#@ after: transform
#@ functions: main

function main
  mov $1, %edi
  call leaf
  call reads_stack
  ret
end main

function leaf
  endbr64
  mov variable(%rip), %eax
  ret
end leaf

function reads_stack
  mov 8(%rsp), %eax
  ret
end reads_stack

.data
variable: .long 7
end_data variable

#@ expect:
# unit main
#   part main, 16 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by inline: 1
#   not emitted: b1
#   fragment 0 of main, hot: b0 b3 b2
#   b0 main, 5 bytes, start
#     exit: fall through to b3
#   b3 main+0x5, 0 bytes
#     +0x5 stand in with 8b 05 .. .. .. .. (6 bytes)
#       field 2 (Delta32): variable, addend -4
#     exit: jump to b2
#     emitted as: fall-through
#     inlined from leaf+0x4
#   b2 main+0xa, 6 bytes
#     +0xa call reads_stack
#     +0xf return
#     exit: return
