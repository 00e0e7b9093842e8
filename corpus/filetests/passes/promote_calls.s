# The first indirect call goes to `usual` 90 times in 100. It gets a comparison with that pointer, and
# a direct call for when they match; the indirect call stays for the other 10. The second call has no
# usual target, and is left alone.
#@ link: relocations fixed
#@ flags: -reorder-blocks=none --pass promote-calls
#@ profile: <_start> <main> 0 100
#@ profile: <.Lbiased> <usual> 0 90
#@ profile: <.Lbiased> <rare> 0 10
#@ profile: <.Leven> <usual> 0 50
#@ profile: <.Leven> <rare> 0 50
#@ after: transform
#@ functions: main

function main
  mov %rdi, %rax
.Lbiased:
  call *%rax
  add $1, %ebx
.Leven:
  call *%rbp
  add %ebx, %eax
  ret
end main

.irp name, usual, rare
function \name
  xor %eax, %eax
  ret
end \name
.endr

.data
.p2align 3
  .quad usual, rare

#@ expect:
# unit main
#   part main, 13 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by promote-calls: 1
#   fragment 0 of main, hot: b0 b3 b1 b2
#   b0 main, 3 bytes, start, count 100
#     +0x3 insert 48 81 f8 .. .. .. .. (7 bytes)
#       field 3 (Pointer32Signed): pointer to usual
#     exit: if condition 4 to b3 (90), else to b1 (10)
#     emitted as: inverted branch to b1
#     tests the target of main+0x3
#   b3 main+0x3, 0 bytes, count 90
#     +0x3 stand in with e8 .. .. .. .. (5 bytes)
#       field 1 (Delta32): code of usual, addend -4
#     exit: jump to b2 (90)
#     emitted as: jump to b2
#   b1 main+0x3, 2 bytes, count 10
#     +0x3 indirect call
#     exit: fall through to b2 (10)
#   b2 main+0x5, 8 bytes, count 100
#     +0x8 indirect call
#     +0xc return
#     exit: return
