# `main` is pinned, so its calls go on arriving at the old entries. `roomy` gets a jump there, and the
# rest of its old body is dead. `tiny` has no room for a jump, so its old body still runs. Pointers
# to either may take the new address, since no pinned code holds one.
#@ link: relocations pie
#@ flags: -skip-funcs=main
#@ after: plan
#@ functions: roomy tiny

function main
  call roomy
  call tiny
  ret
end main

function roomy
  mov $1, %eax
  ret
end roomy

function tiny
  xor %eax, %eax
  ret
end tiny

#@ expect:
# unit roomy
#   part roomy, 6 bytes
#     marks: entry-reached
#     fate: reclaimed
#     treatment: forward-entry, move-labels
#
# unit tiny
#   part tiny, 3 bytes
#     marks: entry-reached
#     fate: repointed
#     treatment: patch-addresses, move-labels, shares-work
