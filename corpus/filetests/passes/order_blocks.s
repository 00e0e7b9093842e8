# In the input, the way that is taken 99 times in 100 needs a taken branch. The new order lets it fall
# through from the entry to the return, by inverting the branch, and the rare block goes last.
#@ link: relocations pie
#@ flags: -reorder-blocks=ext-tsp
#@ profile: <_start> <main> 0 100
#@ profile: <.Lbranch> <.Lusual> 0 99
#@ profile: <.Lbranch> <.Lrare> 0 1
#@ after: transform
#@ functions: main

function main
  test %edi, %edi
.Lbranch:
  jz .Lusual
.Lrare:
  mov $1, %eax
  jmp .Ljoin
.Lusual:
  mov $2, %eax
.Ljoin:
  ret
end main

#@ expect:
# unit main
#   part main, 17 bytes
#     fate: reclaimed
#     treatment: move-labels
#   fragment 0 of main, hot: b0 b2 b3 b1
#   b0 main, 2 bytes, start, count 100
#     exit: if condition 4 to b2 (99), else to b1 (1)
#     emitted as: inverted branch to b1
#   b2 main+0xb, 5 bytes, count 99
#     exit: fall through to b3 (99)
#   b3 main+0x10, 1 byte, count 100
#     +0x10 return
#     exit: return
#   b1 main+0x4, 5 bytes, count 1
#     exit: jump to b3 (1)
#     emitted as: jump to b3
