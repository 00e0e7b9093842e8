// Optimises a function with LLVM, and prints it as x86-64 assembly.
#include <llvm-c/Core.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <stdio.h>

static const char triple[] = "x86_64-pc-linux-gnu";
static const char source[] =
    "define i32 @answer() {\n"
    "  %slot = alloca i32\n"
    "  store i32 6, ptr %slot\n"
    "  %six = load i32, ptr %slot\n"
    "  %product = mul i32 %six, 7\n"
    "  ret i32 %product\n"
    "}\n";

int main(void) {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();

  LLVMMemoryBufferRef text = LLVMCreateMemoryBufferWithMemoryRangeCopy(source, sizeof source - 1, "source");
  LLVMModuleRef module;
  LLVMTargetRef target;
  char *message;
  if (LLVMParseIRInContext(LLVMContextCreate(), text, &module, &message)) return 1;
  if (LLVMGetTargetFromTriple(triple, &target, &message)) return 2;
  LLVMTargetMachineRef machine = LLVMCreateTargetMachine(target, triple, "", "", LLVMCodeGenLevelDefault,
                                                         LLVMRelocPIC, LLVMCodeModelDefault);
  if (LLVMRunPasses(module, "default<O2>", machine, LLVMCreatePassBuilderOptions())) return 3;
  if (LLVMTargetMachineEmitToMemoryBuffer(machine, module, LLVMAssemblyFile, &message, &text)) return 4;
  fwrite(LLVMGetBufferStart(text), 1, LLVMGetBufferSize(text), stdout);
  return 0;
}
