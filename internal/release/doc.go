// Package release has the tests that guard what a release promises: its API, its
// imports and its README.
package release
