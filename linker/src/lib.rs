//! An in-process, JIT-style linker.
//!
//! Workers fill [`Batch`]es with blocks and edges, and append them to a [`LinkGraph`]. A
//! [`Linker`] gives the blocks addresses, then streams their fixed-up bytes to an [`Output`].
//!
//! ```
//! use relace_linker::{Batch, EdgeKind, LinkGraph, Linker, Protection, Section, Sequential, Target};
//!
//! let mut graph = LinkGraph::new();
//! let text = graph.add_section(Section::new(".text", Protection::ReadExecute));
//!
//! let mut batch = Batch::default();
//! let caller = batch.start_block(text, 1);
//! batch.extend(&[0xe8]); // call the next block
//! batch.push_field(EdgeKind::Delta32, Target::Local(caller.offset(1)), -4);
//! batch.start_block(text, 8);
//! batch.extend(&[0xc3]);
//! graph.append(batch);
//!
//! Linker::new().lay_out(&mut graph, &mut Sequential::new(0x1000, 0x1000))?;
//! assert_eq!(graph.read_section(text)?, [0xe8, 3, 0, 0, 0, 0xcc, 0xcc, 0xcc, 0xc3]);
//! # Ok::<(), relace_linker::LinkError>(())
//! ```
//!
//! A [`Loader`] fills a graph from ELF objects and archives, a [`View`] shows one, and a
//! [`Session`] links one into this process:
//!
//! ```no_run
//! use relace_linker::{InputFile, Keep, LinkGraph, Linker, Loader, Main, Session, Stage};
//!
//! let object = InputFile::open("main.o")?;
//! let mut loader = Loader::new();
//! loader.add(object.input()).require("main").keep(Keep::Required);
//! let (mut session, mut graph) = (Session::new(), LinkGraph::new());
//! let pending = session.load(&loader, &mut graph)?;
//!
//! let mut linker = Linker::new();
//! linker.after(Stage::Prune, |graph| {
//!     let text = graph.find_section(".text").unwrap();
//!     graph.reorder(text, graph.section_blocks(text).iter().rev().copied().collect())
//! });
//! let link = session.link(&pending, &mut graph, &mut linker)?;
//!
//! let main = Main::new([c"main".to_owned()]);
//! // SAFETY: the object is trusted, and the session outlives the call.
//! let status = unsafe {
//!     session.start(link, main);
//!     main.call(session.address(link, "main").unwrap())
//! };
//! # Ok::<(), relace_linker::LinkError>(())
//! ```

mod address_map;
pub mod arch;
mod demangle;
mod edge;
mod error;
mod graph;
mod ids;
mod inspect;
mod linker;
mod objects;
mod placement;
mod process;
mod stages;

pub use address_map::{AddressMap, Run};
pub use arch::Arch;
pub use demangle::demangle;
pub use edge::{Edge, EdgeKind, Target};
pub use error::{EdgeError, EdgeProblem, LinkError, SymbolError, SymbolProblem};
pub use graph::{Batch, LinkGraph, Protection, Section};
pub use ids::{Appended, BlockId, LocalBlock, SectionId, SymbolId};
pub use inspect::{Format, Label, Names, View};
pub use linker::Linker;
pub use objects::{
    Definition, Frame, Input, InputFile, Keep, Loaded, Loader, Outside, Request, ThreadLocal,
    ThreadStorage,
};
pub use placement::{Placement, SectionRequest, Sequential};
pub use process::{LinkId, Main, Memory, Pending, Rival, Rivalry, Session};
pub use stages::Stage;
pub use stages::statistics::StageStatistics;
pub use stages::veneers::Veneer;
pub use stages::write::Output;
