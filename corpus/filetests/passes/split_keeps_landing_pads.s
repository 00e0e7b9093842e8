# Neither the branch's other way nor the landing pad ever ran. Without `-split-eh`, only the former
# goes to the cold fragment, and the landing pad stays in the first.
#@ link: relocations pie
#@ flags: -split-functions -split-all-cold
#@ profile: <_start> <main> 0 100
#@ profile: <.Lbranch> <.Ltry> 0 100
#@ profile: <.Ltry> <may_throw> 0 100
#@ after: transform
#@ functions: main

function main
  .cfi_personality 0x1b, personality
  .cfi_lsda 0x1b, .Llsda
  test %edi, %edi
.Lbranch:
  js .Lnegative
.Ltry:
  call may_throw
.Ltry_end:
  ret
.Lnegative:
  xor %eax, %eax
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
#   part main, 19 bytes
#     fate: reclaimed
#     treatment: move-labels
#   entered by address: b3
#   fragment 0 of main, hot: b0 b1 b3
#   b0 main, 2 bytes, start, count 100
#     exit: if condition 8 to b2 (0), else to b1 (100)
#     emitted as: branch to b2
#   b1 main+0x4, 6 bytes, count 100
#     +0x4 call may_throw
#     +0x9 return
#     exit: return
#   b3 main+0xd, 6 bytes, landing-pad, count 0
#     +0x12 return
#     exit: return
#   fragment 1 of main, cold: b2
#   b2 main+0xa, 3 bytes, count 0
#     +0xc return
#     exit: return
