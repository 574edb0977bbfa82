// Makes each console message appear once.

// A form's error is the response to a POST. This turns its history entry into a GET, so that reloading repeats nothing.
history.replaceState(null, "", location.href);

// The back/forward cache would restore an old message together with an old state.
addEventListener("pageshow", (event) => event.persisted && location.reload());
