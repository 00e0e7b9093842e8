# No relocation says where this table ends, and the word after it looks like a fourth entry. The
# comparison proves that the index is at most 2, so a copy of three entries is enough and needs no
# guard. The instruction that takes the table's address will name the copy.
#@ link: stripped pie
#@ after: analysis
#@ functions: main

function main
  cmp $2, %edi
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
cases: .long .Lone - cases, .Ltwo - cases, .Lone - cases
  .long .Ltwo - cases

#@ expect:
# unit main
#   part main, 38 bytes
#   entered by address: b2 b3
#   copy of table .rodata, 4-byte relative entries: b2 b3 b2
#     named instead at main+0x7
#   jump at main+0x15 may reach: b2 b3
#   b0 main, 3 bytes, start
#     exit: if condition 7 to b4, else to b1
#   b1 main+0x5, 18 bytes
#     +0x7 address .rodata
#     +0x15 indirect jump
#     exit: indirect
#   b2 main+0x17, 6 bytes, table-target
#     +0x1c return
#     exit: return
#   b3 main+0x1d, 6 bytes, table-target
#     +0x22 return
#     exit: return
#   b4 main+0x23, 3 bytes
#     +0x25 return
#     exit: return
