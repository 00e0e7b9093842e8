//! Spares the tests from compiling the same program again and again.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use relace_harness::process::write_executable;

use super::listing;

type Files = Vec<(String, Vec<u8>)>;

/// What each build returned, and the files that it made.
pub struct Builds<T>(Mutex<BTreeMap<String, (T, Files)>>);

impl<T: Clone> Builds<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// Has `build` make programs in `folder`, or puts there copies of those that were made for
    /// `name` before.
    pub fn make(&self, name: &str, folder: &Path, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let earlier = self.0.lock().unwrap().get(name).cloned();
        if let Some((result, files)) = earlier {
            for (file, bytes) in files {
                write_executable(&folder.join(file), &bytes)?;
            }
            return Ok(result);
        }
        let before = listing(folder)?;
        let (result, mut files) = (build()?, Files::new());
        for file in listing(folder)? {
            if !before.contains(&file) {
                files.push((file.clone(), fs::read(folder.join(file))?));
            }
        }
        (self.0.lock().unwrap()).insert(name.to_owned(), (result.clone(), files));
        Ok(result)
    }
}
