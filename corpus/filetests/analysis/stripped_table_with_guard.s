# Nothing bounds the index, so any copy of the table might be too short. The load is therefore
# replaced by one that checks the index against the copy's two entries, and otherwise branches to
# the same load in the old body. That body is needed for this, and shares the work. The test prints
# after the transform, which is where the guard's code appears.
#@ link: stripped pie
#@ after: transform
#@ functions: main

function main
  lea cases(%rip), %rdx
  movslq (%rdx,%rdi,4), %rax
  add %rdx, %rax
  jmp *%rax
.Lone:
  mov $1, %eax
  ret
.Ltwo:
  mov $2, %eax
  ret
end main

.section .rodata
cases: .long .Lone - cases, .Ltwo - cases

#@ expect:
# unit main
#   part main, 28 bytes
#     marks: body-needed
#     fate: forwarded
#     treatment: forward-entry, patch-addresses, move-labels, shares-work
#   entered by address: b1 b2
#   guarded copy of table .rodata, 4-byte relative entries: b1 b2
#     read behind a guard at main+0x7
#   jump at main+0xe may reach: b1 b2
#   fragment 0 of main, hot: b0 b1 b2
#   b0 main, 16 bytes, start
#     +0x0 address .rodata
#     +0x7 replace 4 bytes with 48 83 ff 02 0f 83 .. .. .. .. 48 63 84 ba .. .. .. .. (18 bytes)
#       field 6 (Delta32): main+0x7, addend -4
#       field 14 (Pointer32Signed): the guarded copy of .rodata, minus .rodata
#     +0xe indirect jump
#     exit: indirect
#   b1 main+0x10, 6 bytes, table-target
#     +0x15 return
#     exit: return
#   b2 main+0x16, 6 bytes, table-target
#     +0x1b return
#     exit: return
