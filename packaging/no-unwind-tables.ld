/* A release build aborts on a panic and has no symbols, so nothing reads its unwind tables but a
   debugger or profiler. They are a twelfth of the daemon. `make build LEAN=` keeps them. */
SECTIONS { /DISCARD/ : { *(.eh_frame) } } INSERT AFTER .text;
