//! A progress bar for long runs on a terminal.

use std::io::IsTerminal;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use relace::Progress;

/// A run that ends sooner shows nothing.
const DELAY: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

/// Shows nothing unless standard error is a terminal, and clears its line when it is dropped.
pub(super) struct ProgressDisplay {
    is_terminal: bool,
    state: Mutex<ProgressBarState>,
}

struct ProgressBarState {
    visible_from: Instant,
    bar: Option<ProgressBar>,
    /// The phase that the bar shows, and its total.
    shown: (&'static str, u64),
}

impl ProgressBarState {
    fn new() -> Self {
        Self {
            visible_from: Instant::now() + DELAY,
            bar: None,
            shown: ("", 0),
        }
    }
}

impl ProgressDisplay {
    pub(super) fn new() -> Self {
        Self {
            is_terminal: std::io::stderr().is_terminal(),
            state: Mutex::new(ProgressBarState::new()),
        }
    }

    /// Removes the bar, to leave the terminal to another program. It comes back after the usual
    /// delay.
    pub(super) fn clear(&self) {
        if let Ok(mut state) = self.state.lock() {
            *state = ProgressBarState::new();
        }
    }

    pub(super) fn show(&self, progress: Progress) {
        self.show_count(progress.phase, progress.done, progress.total);
    }

    /// A `total` of zero means that it is unknown, and gives a spinner without a bar.
    pub(super) fn show_count(&self, phase: &'static str, done: u64, total: u64) {
        let Some(Ok(mut state)) = self.is_terminal.then(|| self.state.lock()) else {
            return;
        };
        if Instant::now() < state.visible_from {
            return;
        }
        let is_new = std::mem::replace(&mut state.shown, (phase, total)) != (phase, total);
        let bar = state.bar.get_or_insert_with(|| {
            let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
            bar.enable_steady_tick(TICK);
            bar
        });
        if is_new {
            bar.update(|it| {
                it.set_pos(0);
                it.set_len(total);
            });
            bar.set_style(style(total));
            bar.set_message(phase);
        }
        // Worker threads report out of order, and the bar must not move backwards.
        bar.set_position(done.max(bar.position()));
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
