// Package storetest has the tests that the adapters share. Most run in a host's own
// layer store, once with its stock driver and once with ours.
package storetest
