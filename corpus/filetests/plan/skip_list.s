# A skipped function is pinned, and with it the rest of its unit, although the pattern matches only
# the `.cold` part. The pinned code takes the address of `callback` and is never patched, so all
# pointers to `callback` must keep the old address. A pattern that matches nothing gets a warning.
#@ link: relocations pie
#@ flags: '-skip-funcs=.*\.cold,misspelt'
#@ after: plan
#@ functions: main callback

function main
  test %edi, %edi
  js main.cold
  lea callback(%rip), %rax
  ret
end main

function main.cold
  ud2
end main.cold

function callback
  mov $1, %eax
  ret
end callback

#@ expect:
# relace: warning: in the list of functions to skip, no function matches `misspelt`
# unit main
#   part main, 12 bytes
#     fate: pinned (skipped on request)
#   part main.cold, 2 bytes
#     marks: entry-reached
#     fate: pinned (skipped on request)
#
# unit callback
#   part callback, 6 bytes
#     marks: address-taken, address-held
#     fate: forwarded
#     treatment: forward-entry, patch-addresses, move-labels
