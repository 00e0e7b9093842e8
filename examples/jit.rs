//! A small JIT: compiles a formula in reverse Polish notation, links it into memory, and calls it.
//!
//!     cargo run --example jit -- 'x x * 7 + 12 gcd' 1 2 3

use anyhow::{Context, Result, bail, ensure};
use relace::linker::{Batch, EdgeKind, LinkGraph, Linker, Memory, Protection, Section, SymbolId};

/// A function of the host, which the compiled code finds by name.
extern "C" fn gcd(first: i64, second: i64) -> i64 {
    match second {
        0 => first.wrapping_abs(),
        _ => gcd(second, first.wrapping_rem(second)),
    }
}

/// Adds `int64_t formula(int64_t x)`, which keeps its operands on the stack and `x` in `%rbx`.
fn compile(formula: &str, graph: &mut LinkGraph<'_>) -> Result<SymbolId> {
    let text = graph.add_section(Section::new(".text", Protection::ReadExecute));
    let constants = graph.add_section(Section::new(".rodata", Protection::Read));
    let mut pool = Vec::new();

    let mut batch = Batch::default();
    let code = batch.start_block(text, 16);
    batch.extend(&[0x53, 0x48, 0x89, 0xfb]); // push %rbx; mov %rdi, %rbx
    let mut depth = 0_usize;
    for word in formula.split_whitespace() {
        if matches!(word, "+" | "*" | "gcd") {
            depth = depth
                .checked_sub(2)
                .with_context(|| format!("`{word}` needs two operands"))?;
            batch.extend(&[0x5e, 0x5f]); // pop %rsi; pop %rdi
        }
        match word {
            "x" => batch.extend(&[0x53]),                         // push %rbx
            "+" => batch.extend(&[0x48, 0x01, 0xf7, 0x57]),       // add %rsi, %rdi; push %rdi
            "*" => batch.extend(&[0x48, 0x0f, 0xaf, 0xfe, 0x57]), // imul %rsi, %rdi; push %rdi
            "gcd" => {
                // A call needs the stack aligned to 16 bytes: push %rax before, and pop %rcx after.
                batch.extend(&[0x50][..depth % 2]);
                batch.extend(&[0x48, 0xb8]); // movabs $FIELD, %rax
                batch.push_field(EdgeKind::Pointer64, graph.add_symbol(word).into(), 0);
                batch.extend(&[0xff, 0xd0]); // call *%rax
                batch.extend(&[0x59][..depth % 2]);
                batch.extend(&[0x50]); // push %rax
            }
            _ => {
                let number: i64 = word
                    .parse()
                    .with_context(|| format!("`{word}` is no number"))?;
                batch.extend(&[0xff, 0x35]); // push FIELD(%rip), which counts from its own end
                batch.push_field(
                    EdgeKind::Delta32,
                    code.offset(1).into(),
                    pool.len() as i64 - 4,
                );
                pool.extend(number.to_le_bytes());
            }
        }
        depth += 1;
    }
    ensure!(depth == 1, "the formula leaves {depth} values");
    batch.extend(&[0x58, 0x5b, 0xc3]); // pop %rax; pop %rbx; ret
    batch.start_block(constants, 8);
    batch.extend(&pool);

    let (symbol, code) = (graph.add_symbol("formula"), graph.append(batch).block(code));
    graph.define(symbol, code, 0);
    Ok(symbol)
}

#[allow(unsafe_code)]
fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [formula, values @ ..] = &arguments[..] else {
        bail!("usage: jit FORMULA [VALUE...]");
    };
    let mut graph = LinkGraph::new();
    let symbol = compile(formula, &mut graph)?;

    let (mut linker, mut memory) = (Linker::new(), Memory::new());
    linker.resolve_with(|name| (name == "gcd").then_some(gcd as *const () as u64));
    linker.lay_out(&mut graph, &mut memory)?;
    memory.install(&mut linker, &mut graph)?;

    let address = graph
        .address_of(symbol)
        .context("the formula has no address")?;
    // SAFETY: `compile` made a function of this type, and `memory` outlives the calls.
    let function = unsafe { std::mem::transmute::<u64, extern "C" fn(i64) -> i64>(address) };
    for value in values {
        println!("f({value}) = {}", function(value.parse()?));
    }
    Ok(())
}
