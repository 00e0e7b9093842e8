# Relocations would let this table be edited in place. With the pass it also gets a copy, which can lie
# beside other hot tables, and the instruction that takes its address names the copy instead.
#@ link: relocations pie
#@ flags: --pass move-jump-tables
#@ after: transform
#@ functions: main

function main
  and $1, %edi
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
end_data cases

#@ expect:
# unit main
#   part main, 31 bytes
#     fate: reclaimed
#     treatment: move-labels
#   entered by address: b1 b2
#   relocated table cases, 4-byte relative entries: b1 b2
#   copy of table cases, 4-byte relative entries: b1 b2
#     named instead at main+0x3
#   jump at main+0x11 may reach: b1 b2
#   fragment 0 of main, hot: b0 b1 b2
#   b0 main, 19 bytes, start
#     +0x3 address cases
#     +0x11 indirect jump
#     exit: indirect
#   b1 main+0x13, 6 bytes, table-target
#     +0x18 return
#     exit: return
#   b2 main+0x19, 6 bytes, table-target
#     +0x1e return
#     exit: return
