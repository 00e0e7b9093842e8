# In a file at a fixed address, the jump itself names a table of absolute addresses. The bound is
# proved, so the jump will name a copy.
#@ link: stripped fixed
#@ after: analysis
#@ functions: main

function main
  cmp $1, %edi
  ja .Ldefault
  mov %edi, %edi
  jmp *cases(,%rdi,8)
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
.p2align 3
cases: .quad .Lone, .Ltwo

#@ expect:
# unit main
#   part main, 29 bytes
#   entered by address: b2 b3
#   copy of table .rodata, 8-byte absolute entries: b2 b3
#     named instead at main+0x7
#   jump at main+0x7 may reach: b2 b3
#   b0 main, 3 bytes, start
#     exit: if condition 7 to b4, else to b1
#   b1 main+0x5, 9 bytes
#     +0x7 indirect jump
#     exit: indirect
#   b2 main+0xe, 6 bytes, table-target
#     +0x13 return
#     exit: return
#   b3 main+0x14, 6 bytes, table-target
#     +0x19 return
#     exit: return
#   b4 main+0x1a, 3 bytes
#     +0x1c return
#     exit: return
