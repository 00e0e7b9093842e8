# A compiler's `.cold` part runs in the frame of its function, so the two are one unit, and the
# branches between them lead to blocks. The jump to `other` is a tail call, which joins nothing.
# The old cold part jumps back into the first five bytes of `main`, where a jump to the new body
# would go, so `main` is marked `entry-kept`.
#@ link: relocations pie
#@ after: analysis
#@ functions: main.cold other

function main
  test %edi, %edi
  js main.cold
.Lback:
  jmp other
end main

function other
  ret
end other

function main.cold
  neg %edi
  jmp .Lback
end main.cold

#@ expect:
# unit main
#   part main, 6 bytes
#     marks: entry-kept
#   part main.cold, 4 bytes
#   b0 main, 2 bytes, start
#     exit: if condition 8 to b2, else to b1
#   b1 main+0x4, 0 bytes
#     exit: jump to other
#   b2 main.cold, 2 bytes, start
#     exit: jump to b1
#
# unit other
#   part other, 1 byte
#   b0 other, 1 byte, start
#     +0x0 return
#     exit: return
