# A trap follows the indirect jump, so that the processor does not decode on past it. The indirect call
# and the return get none.
#@ link: relocations pie
#@ flags: --pass trap-after-jumps
#@ after: transform
#@ functions: main

function main
  call *%rdi
  test %rax, %rax
  jz .Lnull
  jmp *%rax
.Lnull:
  ret
end main

#@ expect:
# unit main
#   part main, 10 bytes
#     marks: entry-kept
#     fate: reclaimed
#     treatment: move-labels
#   changes by trap-after-jumps: 1
#   fragment 0 of main, hot: b0 b1 b2
#   b0 main, 5 bytes, start
#     +0x0 indirect call
#     exit: if condition 4 to b2, else to b1
#     emitted as: branch to b2
#   b1 main+0x7, 2 bytes
#     +0x7 indirect jump
#     +0x9 insert cc (1 byte)
#     exit: indirect
#   b2 main+0x9, 1 byte
#     +0x9 return
#     exit: return
