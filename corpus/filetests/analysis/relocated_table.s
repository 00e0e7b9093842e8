# Each entry of the table has a relocation, and data flow shows that the jump reads it. So the table
# can be edited in place and needs no copy. Its entries are listed in their own order, repeats too.
#@ link: relocations pie
#@ after: analysis
#@ functions: main

function main
  cmp $3, %edi
  ja .Ldefault
  mov %edi, %edi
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
.Ldefault:
  xor %eax, %eax
  ret
end main

.section .rodata
cases: .long .Ltwo - cases, .Lone - cases, .Ldefault - cases, .Ltwo - cases
end_data cases

#@ expect:
# unit main
#   part main, 38 bytes
#   entered by address: b2 b3 b4
#   relocated table cases, 4-byte relative entries: b3 b2 b4 b3
#   jump at main+0x15 may reach: b2 b3 b4
#   b0 main, 3 bytes, start
#     exit: if condition 7 to b4, else to b1
#   b1 main+0x5, 18 bytes
#     +0x7 address cases
#     +0x15 indirect jump
#     exit: indirect
#   b2 main+0x17, 6 bytes, table-target
#     +0x1c return
#     exit: return
#   b3 main+0x1d, 6 bytes, table-target
#     +0x22 return
#     exit: return
#   b4 main+0x23, 3 bytes, table-target
#     +0x25 return
#     exit: return
