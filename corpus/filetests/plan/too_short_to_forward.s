# The jump to a new body takes five bytes, and goes after any `endbr64`. Only `five` has room for it.
# The others get a new body for their direct callers, but no `forward-entry`: a call through a
# pointer runs their old body, which therefore shares the work.
#@ link: symbols pie
#@ after: plan
#@ functions: four five marked

function main
  call four
  call five
  call marked
  ret
end main

function four
  mov %rdi, %rax
  ret
end four

function five
  lea 1(%rdi), %rax
  ret
end five

function marked
  endbr64
  mov %rdi, %rax
  ret
end marked

#@ expect:
# unit four
#   part four, 4 bytes
#     fate: forwarded
#     treatment: patch-addresses, move-labels, shares-work
#
# unit five
#   part five, 5 bytes
#     fate: forwarded
#     treatment: forward-entry, patch-addresses, move-labels
#
# unit marked
#   part marked, 8 bytes
#     fate: forwarded
#     treatment: patch-addresses, move-labels, shares-work
