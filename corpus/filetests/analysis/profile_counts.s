# The profile has records only for the call and for the two ways of the branch. The jump and the
# fall-through are the only exits of their blocks and so take those blocks' counts, which add up to
# 100 again where the two ways join.
#@ link: relocations pie
#@ profile: <_start> <main> 0 100
#@ profile: <.Lbranch> <.Lelse> 0 30
#@ profile: <.Lbranch> <.Lthen> 0 70
#@ after: analysis
#@ functions: main

function main
  test %edi, %edi
.Lbranch:
  jz .Lelse
.Lthen:
  mov $1, %eax
  jmp .Ljoin
.Lelse:
  mov $2, %eax
.Ljoin:
  ret
end main

#@ expect:
# unit main
#   part main, 17 bytes
#   b0 main, 2 bytes, start, count 100
#     exit: if condition 4 to b2 (30), else to b1 (70)
#   b1 main+0x4, 5 bytes, count 70
#     exit: jump to b3 (70)
#   b2 main+0xb, 5 bytes, count 30
#     exit: fall through to b3 (30)
#   b3 main+0x10, 1 byte, count 100
#     +0x10 return
#     exit: return
