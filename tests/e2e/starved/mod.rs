//! A node on which things run out or stall. A call may give the true answer, or an error that names
//! the cause. Nothing may spin or leak, and lists must answer throughout.

pub mod images;
mod life;
pub mod memory;
pub mod shortages;
mod stalls;
mod stuck;
