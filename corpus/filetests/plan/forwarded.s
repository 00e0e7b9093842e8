# Without relocations, a pointer to the function could be anywhere. So pointers keep the old address,
# and a jump to the new body is written over the old entry.
#@ link: symbols pie
#@ after: plan
#@ functions: called

function main
  call called
  ret
end main

function called
  mov $1, %eax
  ret
end called

#@ expect:
# unit called
#   part called, 6 bytes
#     fate: forwarded
#     treatment: forward-entry, patch-addresses, move-labels
