/* A release build aborts on a panic and has no symbols, so nothing reads its unwind tables but a
   debugger or profiler. They are a twelfth of the daemon. `make build LEAN=` keeps them.
   The static programs must keep theirs: under RUST_BACKTRACE=1 every error takes a backtrace, and
   the unwinder that is linked into them aborts if it cannot find its own frame. */
SECTIONS { /DISCARD/ : { *(.eh_frame) } } INSERT AFTER .text;
