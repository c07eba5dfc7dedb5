//! A bounded queue between the tasks of one core.

use std::cell::RefCell;
use std::rc::Rc;

super::channel_ends!("sync", Rc, RefCell, "channel send", "channel recv");
