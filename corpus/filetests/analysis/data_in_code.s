# Nothing reaches the bytes after the return, and they are not padding, so they may be data that is
# found in some way that we cannot see. The function can still be copied, but its old bytes are
# frozen and its address is held.
#@ link: relocations pie
#@ after: analysis
#@ functions: main

function main
  mov $1, %eax
  ret
  .byte 0x31, 0xc0, 0xc3
end main

#@ expect:
# unit main
#   part main, 9 bytes
#     marks: address-held, body-needed, unpatched, labels-held
#   b0 main, 6 bytes, start
#     +0x5 return
#     exit: return
#   b1 main+0x6, 3 bytes, unreached
#     +0x8 return
#     exit: return
