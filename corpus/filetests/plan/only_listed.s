# `-funcs` rewrites only what it lists. Unlike a skipped function, one that is not listed is left and
# not pinned: its call is patched, so nothing reaches the old entry of `listed`.
#@ link: relocations pie
#@ flags: -funcs=listed
#@ after: plan
#@ functions: main listed

function main
  call listed
  ret
end main

function listed
  mov $1, %eax
  ret
end listed

#@ expect:
# unit main
#   part main, 6 bytes
#     fate: left
#     treatment: patch-branches, patch-addresses
#
# unit listed
#   part listed, 6 bytes
#     fate: reclaimed
#     treatment: move-labels
