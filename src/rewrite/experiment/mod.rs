//! Lets a user's own code take part in a rewrite: order blocks or functions, and watch or change
//! each link.
//!
//! This folder holds only the public interface. It is called from `transform::experiment`,
//! `emit::order` and `place::hooks`.

mod records;

use std::fmt;

use relace_linker::{LinkError, LinkGraph, Names, Stage, StageStatistics};

pub use self::records::{BasicBlock, HotFunction};

/// Changes or watches a rewrite. Put it in [`Options::experiment`](crate::Options::experiment).
/// Every method does nothing by default, and may be called from any thread.
///
/// ```no_run
/// struct SmallestFirst;
///
/// impl relace::Experiment for SmallestFirst {
///     fn order_functions(&self, functions: &mut [relace::HotFunction<'_>]) {
///         functions.sort_by_key(|function| function.size);
///     }
/// }
///
/// let mut options = relace::Options::default();
/// options.experiment = Some(std::sync::Arc::new(SmallestFirst));
/// relace::rewrite("app".as_ref(), "app.new".as_ref(), &options, &|_| {})?;
/// # Ok::<(), relace::Error>(())
/// ```
#[allow(unused_variables, reason = "the names document the methods")]
pub trait Experiment: Send + Sync {
    /// Reorders the blocks of the function of this name, which come in the order that the options
    /// chose. Every order is correct: the entry is put first again, and branches are adjusted.
    /// Splitting comes afterwards. It is not called when instrumenting.
    fn order_blocks(&self, function: &str, blocks: &mut [BasicBlock]) {}

    /// Reorders the hot code, which comes in the order that the options chose.
    fn order_functions(&self, functions: &mut [HotFunction<'_>]) {}

    /// Runs when a stage of a link ends, and may change the graph as a hook of a
    /// [`Linker`](relace_linker::Linker) may, except that new sections must be link-only.
    /// `names` makes names for a [`View`](relace_linker::View). An error ends the rewrite.
    fn after(
        &self,
        link: Link,
        stage: Stage,
        graph: &mut LinkGraph<'_>,
        names: &dyn Fn(&LinkGraph<'_>) -> Names,
    ) -> Result<(), LinkError> {
        Ok(())
    }

    /// Receives the time and counts of each stage, before [`after`](Self::after).
    fn measured(&self, link: Link, statistics: StageStatistics) {}
}

impl fmt::Debug for dyn Experiment {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Experiment")
    }
}

/// One of the links of a rewrite, which all add to the same graph. Each runs the stages up to
/// [`Stage::Resolve`], and the last one runs the rest too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Link {
    /// The new code, with a block for each fragment of a function, and the address map.
    Code,
    /// The unwind and exception tables.
    Tables,
    /// The input's own bytes, with their patches as edges.
    Image,
}
