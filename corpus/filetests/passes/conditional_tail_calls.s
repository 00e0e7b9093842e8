# The branch leads to a block that is only a tail call, so it goes straight to the callee, and that
# block is dropped.
#@ link: relocations pie
#@ flags: --pass conditional-tail-calls
#@ after: transform
#@ functions: main

function main
  test %edi, %edi
  jnz .Ltail
  ret
.Ltail:
  jmp callee
end main

function callee
  ret
end callee

#@ expect:
# unit main
#   part main, 7 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by conditional-tail-calls: 1
#   not emitted: b2
#   fragment 0 of main, hot: b0 b1
#   b0 main, 2 bytes, start
#     exit: if condition 5 to callee, else to b1
#     emitted as: branch to callee
#   b1 main+0x4, 1 byte
#     +0x4 return
#     exit: return
