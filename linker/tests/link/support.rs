use std::sync::Mutex;

use relace_linker::*;

pub const BASE: u64 = 0x1000;

pub fn code(graph: &mut LinkGraph<'_>, name: &str) -> SectionId {
    graph.add_section(Section::new(name, Protection::ReadExecute))
}

pub fn try_lay_out(graph: &mut LinkGraph<'_>) -> Result<(), LinkError> {
    Linker::new().lay_out(graph, &mut Sequential::new(BASE, 0x1000))
}

pub fn lay_out(graph: &mut LinkGraph<'_>) {
    try_lay_out(graph).unwrap();
}

/// Adds a block of bytes with no edges.
pub fn add_block(graph: &mut LinkGraph<'_>, section: SectionId, bytes: &[u8]) -> BlockId {
    let mut batch = Batch::default();
    let block = batch.start_block(section, 1);
    batch.extend(bytes);
    graph.append(batch).block(block)
}

pub fn tail_jump(batch: &mut Batch<'_>, target: impl Into<Target>, offset: i64) {
    batch.extend(&[0xe9]);
    batch.push_field(EdgeKind::TailJump, target.into(), offset);
}

pub fn edge_error<T: std::fmt::Debug>(result: Result<T, LinkError>) -> EdgeError {
    match result {
        Err(LinkError::Edge(error)) => *error,
        other => panic!("expected an edge error, got {other:?}"),
    }
}

pub type Piece = (SectionId, u64, Vec<u8>);

#[derive(Default)]
struct Recorder(Mutex<Vec<Piece>>);

impl Output for Recorder {
    fn write(&self, section: SectionId, address: u64, bytes: &[u8]) -> std::io::Result<()> {
        let piece = (section, address, bytes.to_vec());
        self.0.lock().unwrap().push(piece);
        Ok(())
    }
}

/// What the output receives, sorted.
pub fn write(linker: &mut Linker<'_>, graph: &mut LinkGraph<'_>) -> Result<Vec<Piece>, LinkError> {
    let recorder = Recorder::default();
    linker.write(graph, &recorder)?;
    let mut pieces = recorder.0.into_inner().unwrap();
    pieces.sort();
    Ok(pieces)
}

pub fn with_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.unwrap().install(work)
}
