# With a profile, only functions that ran are rewritten. `never_ran` is left where it is, but its call
# is patched to reach the new body of `ran`, so the old body of `ran` is not needed.
#@ link: relocations pie
#@ profile: <main> <ran> 0 10
#@ after: plan
#@ functions: ran never_ran

function main
  call ran
  ret
end main

function ran
  mov $1, %eax
  ret
end ran

function never_ran
  call ran
  ret
end never_ran

#@ expect:
# unit ran
#   part ran, 6 bytes
#     fate: reclaimed
#     treatment: move-labels
#
# unit never_ran
#   part never_ran, 6 bytes
#     fate: left
#     treatment: patch-branches, patch-addresses
