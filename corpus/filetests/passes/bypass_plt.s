# The call and the tail call to a PLT entry become a call and a jump through that entry's GOT slot,
# which is the first after the three that the psABI reserves. The call within the file stays.
#@ link: relocations shared
#@ flags: --pass bypass-plt
#@ after: transform
#@ functions: main

.hidden main, own    # Otherwise they would get PLT entries too.

function main
  call imported@PLT
  call own
  jmp imported@PLT
end main

function own
  ret
end own

#@ expect:
# unit main
#   part main, 15 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by bypass-plt: 2
#   fragment 0 of main, hot: b0
#   b0 main, 10 bytes, start
#     +0x0 call imported@PLT
#     +0x0 replace 5 bytes with ff 15 .. .. .. .. (6 bytes)
#       field 2 (Delta32): .got.plt+0x18, addend -4
#     +0x5 call own
#     +0xa stand in with ff 25 .. .. .. .. (6 bytes)
#       field 2 (Delta32): .got.plt+0x18, addend -4
#     exit: indirect
