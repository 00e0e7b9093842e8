//! Typed indices into the graph's tables.

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub(crate) u32);

        impl $name {
            /// The id as an index for side tables. Ids count up from 0.
            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

id! {
    /// A section of a graph.
    SectionId
}
id! {
    /// A block of a graph.
    BlockId
}
id! {
    /// A symbol of a graph.
    SymbolId
}
id! {
    /// A block of a batch. [`Appended::block`] gives its id in the graph.
    LocalBlock
}

// No table reaches `u32::MAX` entries, so an id that saturates refers to nothing. The link then
// reports it as undefined, where one that wrapped could hit another block or symbol.

impl LocalBlock {
    /// The block started `n` blocks after this one.
    #[inline]
    pub fn offset(self, n: u32) -> Self {
        Self(self.0.saturating_add(n))
    }
}

impl SymbolId {
    /// The symbol added `n` symbols after this one.
    #[inline]
    pub fn offset(self, n: u32) -> Self {
        Self(self.0.saturating_add(n))
    }
}

/// Where the blocks of a batch went in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub(crate) first: u32,
}

impl Appended {
    /// The graph's id for a block of the batch.
    #[inline]
    pub fn block(self, local: LocalBlock) -> BlockId {
        BlockId(self.first.saturating_add(local.0))
    }
}
