//! The symbols that a linker script puts at the ends of a program's sections, such as `etext`.

use crate::{Batch, BlockId, LinkError, LinkGraph, Protection, Section, SectionId};

#[derive(Clone, Copy)]
enum Bound {
    /// The start of the loader's section of this name.
    Start(&'static str),
    End(&'static str),
    /// The end of the whole link.
    Last,
}

/// Each is an empty block, which waits in another section until its own exists.
#[derive(Default)]
pub(super) struct Bounds(Vec<(BlockId, Bound)>);

impl Bounds {
    /// Adds `name` to the section `waiting`, if it is a bound.
    pub(super) fn provide(
        &mut self,
        name: &str,
        waiting: SectionId,
        graph: &mut LinkGraph<'_>,
    ) -> Option<BlockId> {
        let bound = match name {
            "etext" | "_etext" | "__etext" => Bound::End(".fini"),
            "edata" | "_edata" => Bound::End(".data"),
            "__bss_start" => Bound::Start(".bss"),
            "end" | "_end" => Bound::Last,
            "__preinit_array_start" => Bound::Start(".preinit_array"),
            "__preinit_array_end" => Bound::End(".preinit_array"),
            "__init_array_start" => Bound::Start(".init_array"),
            "__init_array_end" => Bound::End(".init_array"),
            "__fini_array_start" => Bound::Start(".fini_array"),
            "__fini_array_end" => Bound::End(".fini_array"),
            _ => return None,
        };
        let mut batch = Batch::default();
        let block = batch.zero_block(waiting, 1, 0);
        let block = graph.append(batch).block(block);
        self.0.push((block, bound));
        Some(block)
    }

    /// Takes each bound to its place, once the objects are loaded.
    pub(super) fn settle(&self, graph: &mut LinkGraph<'_>) -> Result<(), LinkError> {
        for &(block, bound) in &self.0 {
            let section = match bound {
                Bound::Start(name) | Bound::End(name) => {
                    let named = graph
                        .sections()
                        .filter(|&it| graph.section(it).name() == name);
                    named.last().expect("the loader makes all of its sections")
                }
                Bound::Last => graph.add_section(Section::new(".end", Protection::ReadWrite)),
            };
            graph.move_blocks(&[(block, section)])?;
            if let Bound::Start(_) = bound {
                graph.sections[section.index()].blocks.rotate_right(1);
            }
        }
        Ok(())
    }
}
