//! Writes a runnable program of any size.

use std::env;

use anyhow::{Context, Result, bail};
use relace_harness::shapes::Shape;

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let names = Shape::ALL.map(Shape::name).join("|");
    let [shape, size, seed, output] = &arguments[..] else {
        bail!("usage: generate {names} SIZE SEED OUTPUT");
    };
    let found = Shape::ALL.into_iter().find(|it| it.name() == *shape);
    found
        .with_context(|| format!("the shapes are {names}"))?
        .build(
            size.parse().context("the size")?,
            seed.parse().context("the seed")?,
            output.as_ref(),
        )
}
