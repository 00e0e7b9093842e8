# Just before the indirect call, its operand and the number of its site are pushed for the routine that
# records targets. The direct call needs no record. Either call may throw or return twice, so the
# code before, between and after them has a counter each.
#@ link: relocations pie
#@ flags: -instrument
#@ after: transform
#@ functions: main

function main
  xor %edi, %edi
  call *callback(%rip)
  xor %edi, %edi
  call direct
  xor %eax, %eax
  ret
end main

function direct
  ret
end direct

.bss
.p2align 3
callback: .zero 8
end_data callback

#@ expect:
# unit main
#   part main, 18 bytes
#     fate: reclaimed
#     treatment: move-labels
#   fragment 0 of main, hot: b0
#   b0 main, 18 bytes, start
#     +0x0 insert 48 ff 05 .. .. .. .. (7 bytes)
#       field 3 (Delta32): counters, addend -4
#     +0x2 insert 48 8d 64 24 80 ff 35 .. .. .. .. 68 13 00 00 00 e8 .. .. .. .. 48 8d a4 24 90 00 00 00 (29 bytes)
#       field 7 (Delta32): callback, addend -4
#       field 17 (Delta32): recorder, addend -4
#       stack lowered by 128 from byte 5, 136 from byte 11, 144 from byte 16, 0 from byte 29
#     +0x2 access callback
#     +0x2 indirect call
#     +0x8 insert 48 ff 05 .. .. .. .. (7 bytes)
#       field 3 (Delta32): counters, addend 4
#     +0xa call direct
#     +0xf insert 48 ff 05 .. .. .. .. (7 bytes)
#       field 3 (Delta32): counters, addend 12
#     +0x11 return
#     exit: return
