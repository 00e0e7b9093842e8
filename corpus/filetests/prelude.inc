# This is assembled before each file test.

# Opens a function that has a symbol and an FDE.
.macro function name
  .p2align 4
  .globl \name
  .type \name, @function
\name:
  .cfi_startproc
.endm

.macro end name
  .cfi_endproc
  .size \name, . - \name
.endm

# Gives a variable or a table its size, by which the printed IR can name it.
.macro end_data name
  .type \name, @object
  .size \name, . - \name
.endm

# The call also gives the code a relocation. Without any, --emit-relocs would leave no trace.
.text
function _start
  call main
  ud2
end _start
