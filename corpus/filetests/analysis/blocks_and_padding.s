# A block ends at each branch and before each branch target, but not at a call. Its size leaves out
# the closing branch. The padding before the loop closes b0 and is not counted in its size, and the
# padding after the jump is a block of its own that nothing reaches. Neither is taken for data, so
# `main` gets no mark.
#@ link: relocations pie
#@ after: analysis
#@ functions: main

function main
  mov limit(%rip), %ebx
  nopl (%rax)
.Lloop:
  call step
  dec %ebx
  jz .Ldone
  jmp .Lloop
  nopl (%rax)
.Ldone:
  ret
end main

function step
  ret
end step

.data
limit: .long 3
end_data limit

#@ expect:
# unit main
#   part main, 24 bytes
#   b0 main, 6 bytes, start
#     +0x0 access limit
#     exit: fall through to b1
#   b1 main+0x9, 7 bytes
#     +0x9 call step
#     exit: if condition 4 to b4, else to b2
#   b2 main+0x12, 0 bytes
#     exit: jump to b1
#   b3 main+0x14, 0 bytes, unreached
#     exit: fall through to b4
#   b4 main+0x17, 1 byte
#     +0x17 return
#     exit: return
