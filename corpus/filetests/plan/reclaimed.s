# Relocations show every reference, and all can be patched, so nothing can reach either old body.
# The new address of `pointed_to` becomes a value, and so keeps the alignment of the old one.
#@ link: relocations pie
#@ after: plan
#@ functions: called pointed_to

function main
  call called
  ret
end main

function called
  mov $1, %eax
  ret
end called

function pointed_to
  mov $2, %eax
  ret
end pointed_to

.data
.p2align 3
  .quad pointed_to

#@ expect:
# unit called
#   part called, 6 bytes
#     fate: reclaimed
#     treatment: move-labels
#
# unit pointed_to
#   part pointed_to, 6 bytes
#     marks: address-taken
#     fate: reclaimed
#     treatment: keep-alignment, move-labels
