# No branch leads to the code after the return. Only the LSDA shows that the unwinder enters it, so
# it is a live block with the role of a landing pad, and not unreached bytes that might be data.
#@ link: relocations pie
#@ after: analysis
#@ functions: main

function main
  .cfi_personality 0x1b, personality
  .cfi_lsda 0x1b, .Llsda
.Ltry:
  call may_throw
.Ltry_end:
  ret
.Lpad:
  mov $1, %eax
  ret
end main

function may_throw
  ret
end may_throw

function personality
  ret
end personality

.section .gcc_except_table, "a"
.Llsda:
  .byte 0xff, 0xff, 0x01    # No landing pad base, no type table, and call sites in ULEB128.
  .uleb128 4
  .uleb128 .Ltry - main, .Ltry_end - .Ltry, .Lpad - main, 0

#@ expect:
# unit main
#   part main, 12 bytes
#   entered by address: b1
#   b0 main, 6 bytes, start
#     +0x0 call may_throw
#     +0x5 return
#     exit: return
#   b1 main+0x6, 6 bytes, landing-pad
#     +0xb return
#     exit: return
