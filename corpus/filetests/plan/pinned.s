# Each of these functions would go wrong, or could not be understood, at another address. Each is
# pinned with its own reason, and none of its bytes is patched.
#@ link: relocations pie
#@ after: plan
#@ functions: calls_itself_inside overlaps undecodable signal_return

function main
  ret
end main

function calls_itself_inside
  call .Linner
  ret
.Linner:
  ret
end calls_itself_inside

function overlaps
  test %edi, %edi
  jz .Lwide + 1    # The first byte of the immediate is `ret`.
.Lwide:
  mov $0xc3, %eax
  ret
end overlaps

function undecodable
  xor %eax, %eax
  .byte 0x06    # `push %es` does not exist in 64-bit mode.
  ret
end undecodable

function signal_return
  .cfi_signal_frame
  mov $15, %eax
  syscall
  ud2
end signal_return

#@ expect:
# unit calls_itself_inside
#   part calls_itself_inside, 7 bytes
#     marks: address-held, body-needed, unpatched, labels-held
#     fate: pinned (calls into its own body, so it may use the return address)
#
# unit overlaps
#   part overlaps, 10 bytes
#     marks: address-held, body-needed, unpatched, labels-held
#     fate: pinned (a branch lands inside an instruction)
#
# unit undecodable
#   part undecodable, 4 bytes
#     marks: address-held, body-needed, unpatched, labels-held
#     fate: pinned (runs into bytes that do not decode)
#
# unit signal_return
#   part signal_return, 9 bytes
#     marks: address-held, body-needed, unpatched, labels-held
#     fate: pinned (returns from a signal handler)
