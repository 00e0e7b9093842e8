# The addresses of two labels are values, as with GNU C's `goto *`: one is taken by an instruction
# and one is stored in data. Both blocks are entered by address, and the jump may reach either.
# Only the first is long enough for a jump to the new body to be written over it.
#@ link: relocations pie
#@ after: analysis
#@ functions: main

function main
  lea .Llong(%rip), %rax
  test %edi, %edi
  cmovz stored(%rip), %rax
  jmp *%rax
.Llong:
  mov $1, %eax
  ret
.Lshort:
  ret
end main

.data
.p2align 3
stored: .quad .Lshort
end_data stored

#@ expect:
# unit main
#   part main, 26 bytes
#   entered by address: b1 b2
#   labels with room for a jump: b1
#   jump at main+0x11 may reach: b1 b2
#   b0 main, 19 bytes, start
#     +0x0 address main+0x13
#     +0x9 access stored
#     +0x11 indirect jump
#     exit: indirect
#   b1 main+0x13, 6 bytes, label
#     +0x18 return
#     exit: return
#   b2 main+0x19, 1 byte, label
#     +0x19 return
#     exit: return
