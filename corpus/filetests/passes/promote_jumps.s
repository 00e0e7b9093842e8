# The jump through the table goes to the second case 90 times in 100. It gets a comparison with that
# block's new address and a direct branch there; the indirect jump stays for the other 10.
#@ link: relocations pie
#@ flags: -reorder-blocks=none --pass promote-jumps
#@ profile: <_start> <main> 0 100
#@ profile: <.Ljump> <.Lone> 0 10
#@ profile: <.Ljump> <.Ltwo> 0 90
#@ after: transform
#@ functions: main

function main
  and $1, %edi
  lea cases(%rip), %rdx
  movslq (%rdx,%rdi,4), %rax
  add %rdx, %rax
.Ljump:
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
#   jump at main+0x11 may reach: b1 b2
#   changes by promote-jumps: 1
#   fragment 0 of main, hot: b0 b3 b1 b2
#   b0 main, 17 bytes, start, count 100
#     +0x3 address cases
#     +0x11 insert 48 8d 64 24 80 41 53 4c 8d 1d .. .. .. .. 4c 39 d8 41 5b 48 8d a4 24 80 00 00 00 (27 bytes)
#       field 10 (Delta32): b2, addend -4
#       stack lowered by 128 from byte 5, 136 from byte 7, 128 from byte 19, 0 from byte 27
#     exit: if condition 4 to b2 (90), else to b3 (10)
#     emitted as: branch to b2
#     tests the target of main+0x11
#   b3 main+0x11, 2 bytes, count 10
#     +0x11 indirect jump
#     exit: indirect, to b1 (10), to b2 (0)
#   b1 main+0x13, 6 bytes, table-target, count 10
#     +0x18 return
#     exit: return
#   b2 main+0x19, 6 bytes, table-target, count 90
#     +0x1e return
#     exit: return
