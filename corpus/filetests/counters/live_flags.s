# Each function needs one counter, and no calling convention is assumed, so the flags are live unless
# an instruction overwrites them. `flags_dead` gets an increment just before its `cmp`. The others
# read the carry flag that they were called with. `register_dead` counts with `lea` through the
# register that it is about to overwrite. `all_live` has none free, so it steps over the red zone
# and saves one.
#@ link: relocations pie
#@ flags: -instrument
#@ after: transform
#@ functions: flags_dead register_dead all_live

function main
  ret
end main

function flags_dead
  mov (%rdi), %eax
  cmp %esi, %eax
  ret
end flags_dead

function register_dead
  mov $0, %ecx
  setc %cl
  ret
end register_dead

function all_live
  setc %al
  ret
end all_live

#@ expect:
# unit flags_dead
#   part flags_dead, 5 bytes
#     fate: reclaimed
#     treatment: move-labels
#   fragment 0 of flags_dead, hot: b0
#   b0 flags_dead, 5 bytes, start
#     +0x2 insert 48 ff 05 .. .. .. .. (7 bytes)
#       field 3 (Delta32): counters, addend -4
#     +0x4 return
#     exit: return
#
# unit register_dead
#   part register_dead, 9 bytes
#     fate: reclaimed
#     treatment: move-labels
#   fragment 0 of register_dead, hot: b0
#   b0 register_dead, 9 bytes, start
#     +0x0 insert 48 8b 0d .. .. .. .. 48 8d 49 01 48 89 0d .. .. .. .. (18 bytes)
#       field 3 (Delta32): counters, addend -4
#       field 14 (Delta32): counters, addend -4
#     +0x8 return
#     exit: return
#
# unit all_live
#   part all_live, 4 bytes
#     fate: reclaimed
#     treatment: move-labels
#   fragment 0 of all_live, hot: b0
#   b0 all_live, 4 bytes, start
#     +0x0 insert 48 8d 64 24 80 50 48 8b 05 .. .. .. .. 48 8d 40 01 48 89 05 .. .. .. .. 58 48 8d a4 24 80 00 00 00 (33 bytes)
#       field 9 (Delta32): counters, addend -4
#       field 20 (Delta32): counters, addend -4
#       stack lowered by 128 from byte 5, 136 from byte 6, 128 from byte 25, 0 from byte 33
#     +0x3 return
#     exit: return
