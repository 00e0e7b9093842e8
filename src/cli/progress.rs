//! A progress bar for long runs on a terminal.

use std::io::IsTerminal;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use relace::Progress;

/// A run that ends sooner shows nothing.
const DELAY: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

/// Clears its line when it is dropped.
pub(super) struct ProgressDisplay {
    /// Unset if stderr is not a terminal.
    visible_from: Option<Instant>,
    bar: OnceLock<ProgressBar>,
    shown: Mutex<(&'static str, u64)>,
}

impl ProgressDisplay {
    pub(super) fn new() -> Self {
        Self {
            visible_from: std::io::stderr()
                .is_terminal()
                .then(|| Instant::now() + DELAY),
            bar: OnceLock::new(),
            shown: Mutex::default(),
        }
    }

    pub(super) fn show(&self, progress: Progress) {
        if self.visible_from.is_none_or(|time| Instant::now() < time) {
            return;
        }
        let Ok(mut shown) = self.shown.lock() else {
            return;
        };
        let bar = self.bar.get_or_init(|| {
            let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
            bar.enable_steady_tick(TICK);
            bar
        });
        if *shown != (progress.phase, progress.total) {
            *shown = (progress.phase, progress.total);
            bar.update(|state| {
                state.set_pos(0);
                state.set_len(progress.total);
            });
            bar.set_style(style(progress.total));
            bar.set_message(progress.phase);
        }
        // Workers report out of order.
        bar.set_position(progress.done.max(bar.position()));
    }
}

fn style(total: u64) -> ProgressStyle {
    let template = match total {
        0 => "{spinner} {msg}",
        _ => "{spinner} {msg:24} [{bar:30}] {percent}%",
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    style.progress_chars("=> ")
}
